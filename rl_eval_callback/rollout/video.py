"""Film episodes as MP4, frame by frame."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.actor import Step
from rl_eval_callback.envs.batch import EnvBatch
from rl_eval_callback.errors import Checks, EvalError, quote
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.results import Episode
from rl_eval_callback.rollout.observers import Observer

MAX_FRAMES = 300
SLOWEST_FPS, FASTEST_FPS = 10, 50


class NoRenderer(EvalError):
    """Unlike other failures of filming, this one is not passed over."""


def require_encoder() -> None:
    if find_spec("imageio_ffmpeg") is None:
        raise EvalError("`num_videos` needs an encoder. Install this package's `[video]` extra.")


def most_informative(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """The worst, the best, the median, and then the next worst."""
    ranked = sorted(episodes, key=lambda episode: episode.reward)
    order = dict.fromkeys([0, len(ranked) - 1, len(ranked) // 2, *range(min(count, len(ranked)))])
    return [ranked[rank] for rank in list(order)[:count]]


class Reel:
    """One film on its way to the encoder. A long episode is filmed at every few steps."""

    def __init__(self, length: int, fps: float) -> None:
        self.stride = math.ceil((length + 1) / MAX_FRAMES)
        self.frames = 0
        self._fps = min(max(fps / self.stride, min(fps, SLOWEST_FPS)), FASTEST_FPS)
        self._stack = ExitStack()
        self._writer: Any = None

    def add(self, frame: Any) -> None:
        if self._writer is None:
            import imageio_ffmpeg

            self._path = Path(self._stack.enter_context(TemporaryDirectory(prefix="rl-eval-"))) / "episode.mp4"
            size = frame.shape[1], frame.shape[0]
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path), size, fps=self._fps, macro_block_size=2, ffmpeg_log_level="error"
            )
            self._stack.callback(self._writer.close)
            self._writer.send(None)
        self._writer.send(np.ascontiguousarray(frame[..., :3], dtype=np.uint8))
        self.frames += 1

    def finish(self) -> bytes:
        with self._stack:
            self._writer.close()
            video = self._path.read_bytes()
        if b"moov" not in video:  # The index, which is written last.
            raise OSError("the encoder did not finish the file")
        return video

    def discard(self) -> None:
        self._stack.close()


class Camera(Observer):
    """A film that fails is dropped with a note; a renderer that never worked is an error."""

    def __init__(self, envs: EnvBatch, lengths: Mapping[int, int], renderer_works: bool, checks: Checks) -> None:
        """`lengths` gives the episodes to film, each with the length that it is expected to have."""
        fps = getattr(envs.env, "metadata", {}).get("render_fps") or 30
        self._envs, self._checks = envs, checks
        self._reels = {index: Reel(length, fps) for index, length in lengths.items()}
        self.renderer_works = renderer_works
        self.videos: dict[int, bytes] = {}

    def begin(self, step: Step, rows: Iterable[int]) -> None:
        for row in rows:
            self._film(step, row, over=False)

    def observe(self, step: Step) -> None:
        for index in list(self._reels):
            if step.playing.get(row := index % self._envs.rows) == index:
                self._film(step, row, over=row in step.ended)

    def close(self) -> None:
        for reel in self._reels.values():
            reel.discard()

    def _film(self, step: Step, row: int, over: bool) -> None:
        index = step.playing[row]
        if (reel := self._reels.get(index)) is None:
            return
        try:
            # A batched env may already show the row's next episode.
            if self._envs.independent if over else step.time[row] % reel.stride == 0:
                reel.add(self._render(row))
            if over or reel.frames > MAX_FRAMES:
                self.videos[index] = reel.finish()
                del self._reels[index]
        except Exception as error:
            self._reels.pop(index).discard()
            if not self.renderer_works:
                raise NoRenderer(
                    f"`num_videos` is set, but the env cannot render frames. {quote(error)}. A factory needs a "
                    "`render_mode` parameter, a built env render_mode='rgb_array', and MuJoCo without a screen "
                    "MUJOCO_GL=egl."
                ) from error
            self._checks.note(f"A video was dropped; the scores stand. ({quote(error)})")

    def _render(self, row: int) -> trees.Array:
        with kept_generators():
            frame = trees.to_numpy(self._envs.render(row))
        if getattr(frame, "ndim", 0) != 3:
            raise TypeError(f"`render` returned {type(frame).__name__}, not an image")
        self.renderer_works = True
        return frame
