"""Progress with time remaining: bars on a terminal, and a line now and then in a log."""

import time
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

_LOG_SECONDS = 15


class _LoggedProgress(bars.Progress):
    _last_line = 0.0

    def stop(self) -> None:
        """Nothing was drawn, but rich 14.0 would print a blank line."""

    def advance(self, task_id: bars.TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        task = next(task for task in self.tasks if task.id == task_id)
        if task.time_remaining is not None and time.monotonic() > self._last_line + _LOG_SECONDS:
            self._last_line = time.monotonic()
            left = timedelta(seconds=task.time_remaining)
            self.console.print(f"{task.description}: {task.percentage:.0f}%, {left} left")


def progress_bars() -> bars.Progress:
    console = Console(stderr=True)
    kind = bars.Progress if console.is_terminal else _LoggedProgress
    return kind(
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=24 * 3600,  # one block can take far longer than the usual 30 s
        disable=not console.is_terminal,
    )
