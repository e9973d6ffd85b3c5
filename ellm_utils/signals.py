"""Turning Ctrl-C and SIGTERM into a request to stop at a point where the run can be saved."""

import contextlib
import signal
import threading
from typing import Any

from ellm_utils.language_model import LanguageModel


class StopSignal(contextlib.ExitStack):
    """`close` restores the previous handlers."""

    number = 0  # of the signal that was received, if any

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, self.request_stop))

    def request_stop(self, number: int, frame: Any) -> None:
        """The current iteration is finished first, unless it waits for a language model."""
        self.number = number
        if LanguageModel.is_waiting:
            raise KeyboardInterrupt
