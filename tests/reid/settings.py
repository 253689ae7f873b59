"""Settings for the small synthetic videos of the ReID tests."""

CROP_OVERRIDES = {"reid.crops.min_side_px": 8, "reid.crops.min_images": 6}
_TRAINING = {"osnet_width": 0.125, "width_px": 32, "height_px": 32, "embedding_size": 16, "threads": 1}
_TRAINING |= {"epochs": 7, "learning_rate": 0.005, "step_epochs": 6}
TRAINING_OVERRIDES = {f"reid.train.{name}": value for name, value in _TRAINING.items()}


def to_cli_arguments(overrides):
    return [f"--set={name}={value}" for name, value in overrides.items()]
