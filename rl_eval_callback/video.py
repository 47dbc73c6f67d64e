"""Film episodes as MP4, frame by frame."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rl_eval_callback import trees
from rl_eval_callback.envs.protocol import Rows
from rl_eval_callback.errors import EvalError, quote
from rl_eval_callback.isolation.generators import kept_generators
from rl_eval_callback.results import Episode

MAX_FRAMES = 300
SLOWEST_FPS, FASTEST_FPS = 10, 50
NO_RENDERER = "`num_videos` is set, but the env cannot render frames."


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


class Camera:
    """A rollout watcher. A film that fails is dropped with a note; a renderer that never worked is an error."""

    def __init__(self, rows: Rows, lengths: Mapping[int, int], renderer_works: bool) -> None:
        fps = getattr(rows.env, "metadata", {}).get("render_fps") or 30
        self._rows = rows
        self._reels = {index: Reel(length, fps) for index, length in lengths.items()}
        self.renderer_works = renderer_works
        self.videos: dict[int, bytes] = {}
        self.notes: set[str] = set()

    def __call__(self, finished: int) -> None:
        running = self._rows.running() if self._reels else {}
        for index, reel in list(self._reels.items()):
            try:
                self._film(index, reel, running.get(index))
            except Exception as error:
                self._reels.pop(index).discard()
                if not self.renderer_works:
                    raise EvalError(
                        f"{NO_RENDERER} {quote(error)}. A factory needs a `render_mode` parameter, a built env "
                        "render_mode='rgb_array', and MuJoCo without a screen MUJOCO_GL=egl."
                    ) from error
                self.notes.add(f"A video was dropped; the scores stand. ({quote(error)})")

    def close(self) -> None:
        for reel in self._reels.values():
            reel.discard()

    def _film(self, index: int, reel: Reel, steps: int | None) -> None:
        over = steps is None and reel.frames > 0
        due = steps is not None and (steps % reel.stride == 0 or not reel.frames)
        # A batched env may already show the row's next episode.
        if due or (over and self._rows.independent):
            reel.add(self._render(index))
        if over or reel.frames > MAX_FRAMES:
            self.videos[index] = reel.finish()
            del self._reels[index]

    def _render(self, index: int) -> Any:
        with kept_generators():
            frame = trees.to_numpy(self._rows.render(index % self._rows.count))
        if getattr(frame, "ndim", 0) != 3:
            raise TypeError(f"`render` returned {type(frame).__name__}, not an image")
        self.renderer_works = True
        return frame
