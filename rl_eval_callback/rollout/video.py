"""Film episodes as MP4, frame by frame."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.envs.vector import OutOfView
from rl_eval_callback.errors import Checks, EvalError, quote
from rl_eval_callback.results import EvalResult, tasks_from_the_worst
from rl_eval_callback.rollout.observers import Observer
from rl_eval_callback.support import trees
from rl_eval_callback.support.generators import kept_generators

MAX_FRAMES = 300
SLOWEST_FPS, FASTEST_FPS = 10, 50


class NoRenderer(EvalError):
    """Raised if the env has never rendered a frame. Other failures of filming only leave a note."""


def require_encoder() -> None:
    if find_spec("imageio_ffmpeg") is None:
        raise EvalError("`num_videos` needs an encoder. Install this package's `[video]` extra.")


def most_informative(result: EvalResult, among: Iterable[int], count: int) -> list[int]:
    """Positions of the worst, the best, the median, then the next worst. In a suite, of the worst tasks' worst.

    A failure is worse than any success, since a quick success may have the lowest return.
    """
    episodes = result.episodes
    ranked = sorted(among, key=lambda position: (bool(episodes[position].success), episodes[position].reward))
    if tasks := tasks_from_the_worst(result):
        of_task = ([position for position in ranked if episodes[position].task == name] for name in tasks)
        return [position for turn in zip_longest(*of_task) for position in turn if position is not None][:count]
    order = dict.fromkeys([0, len(ranked) - 1, len(ranked) // 2, *range(min(count, len(ranked)))])
    return [ranked[rank] for rank in list(order)[:count] if ranked]


class VideoWriter:
    """One film on its way to the encoder. A long episode is filmed at every few steps."""

    def __init__(self, length: int) -> None:
        self.stride = math.ceil((length + 1) / MAX_FRAMES)
        self.frames = 0
        self.steps_per_second = 0.0
        self._first_frame: Any = None
        self._stack = ExitStack()
        self._writer: Any = None

    def add(self, frame: Any) -> None:
        """Add a frame. The first is held back until the film's speed is known."""
        frame = np.array(frame[..., :3], dtype=np.uint8, order="C")
        if self.frames:
            self._open().send(frame)
        else:
            self._first_frame = frame
        self.frames += 1

    def _open(self) -> Any:
        if self._writer is None:
            import imageio_ffmpeg

            self._path = Path(self._stack.enter_context(TemporaryDirectory(prefix="rl-eval-"))) / "episode.mp4"
            size = self._first_frame.shape[1], self._first_frame.shape[0]
            fps = min(max(self.steps_per_second / self.stride, min(self.steps_per_second, SLOWEST_FPS)), FASTEST_FPS)
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path), size, fps=fps, macro_block_size=2, ffmpeg_log_level="error"
            )
            self._stack.callback(self._writer.close)
            self._writer.send(None)
            self._writer.send(self._first_frame)
        return self._writer

    def finish(self) -> bytes:
        with self._stack:
            self._open().close()
            video = self._path.read_bytes()
        if b"moov" not in video:  # The index, which is written last.
            raise OSError("the encoder did not finish the file")
        return video

    def discard(self) -> None:
        self._stack.close()


class VideoRecorder(Observer):
    """Films some episodes. A film that fails is dropped with a note, unless the renderer has never worked."""

    def __init__(self, envs: EnvBatch, lengths: Mapping[int, int], renderer_works: bool, checks: Checks) -> None:
        """`lengths` gives the episodes to film, each with the length that it is expected to have."""
        self._envs, self._checks = envs, checks
        self._writers = {index: VideoWriter(length) for index, length in lengths.items()}
        self.renderer_works = renderer_works
        self.videos: dict[int, bytes] = {}

    def begin(self, step: Step, rows: Iterable[int]) -> None:
        for row in rows:
            if step.playing[row] in self._writers:
                self._envs.start_timing(row)
            self._film(step, row, over=False)

    def observe(self, step: Step) -> None:
        for index in list(self._writers):
            if step.playing.get(row := index % self._envs.rows) == index:
                if step.time[row] == 1:
                    self._writers[index].steps_per_second = self._envs.stop_timing(row)
                self._film(step, row, over=row in step.ended)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.discard()

    def _film(self, step: Step, row: int, over: bool) -> None:
        index = step.playing[row]
        if (writer := self._writers.get(index)) is None:
            return
        try:
            # A batched env may already show the row's next episode.
            if self._envs.independent if over else step.time[row] % writer.stride == 0:
                writer.add(self._render(row))
            if over or writer.frames > MAX_FRAMES:
                self.videos[index] = writer.finish()
                del self._writers[index]
        except OutOfView as error:
            self._turn_to(error.row_in_view, step, row)
        except Exception as error:
            self._writers.pop(index).discard()
            if not self.renderer_works:
                raise NoRenderer(
                    f"`num_videos` is set, but the env cannot render frames. {quote(error)}. A factory needs a "
                    "`render_mode` parameter, a built env render_mode='rgb_array', and MuJoCo without a screen "
                    "MUJOCO_GL=egl."
                ) from error
            self._checks.note(f"A video was dropped; the scores stand. ({quote(error)})")

    def _turn_to(self, row_in_view: int, step: Step, row: int) -> None:
        """Film the episode that the env shows in place of this row's, unless it is being filmed already."""
        writer, shown = self._writers.pop(step.playing[row]), step.playing.get(row_in_view)
        if row_in_view > row and shown is not None and shown not in self._writers:
            self._writers[shown] = writer
        else:
            self._checks.note(f"The env renders only its row {row_in_view}, so no other row's episodes are filmed.")

    def _render(self, row: int) -> trees.Array:
        with kept_generators():
            frame = trees.to_numpy(self._envs.render(row))
        if getattr(frame, "ndim", 0) != 3:
            raise TypeError(f"`render` returned {type(frame).__name__}, not an image")
        self.renderer_works = True
        return frame
