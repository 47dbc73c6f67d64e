"""What Gymnasium's own wrappers do. Playing its envs is the job of `envs/`."""

from rl_eval_callback.support.libraries import Integration


class Gymnasium(Integration):
    packages = ("gymnasium",)
    statistics_wrappers = ("RecordEpisodeStatistics",)
    reward_reshapers = ("NormalizeReward", "ClipReward")
    input_wrappers = ("FrameStackObservation", "MaxAndSkipObservation", "AtariPreprocessing", "RepeatAction")
    normalizers = ("NormalizeObservation",)
    update_switch = "update_running_mean"
