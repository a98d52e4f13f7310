"""Speech for Whisper, made by espeak-ng."""

import subprocess
import tempfile
from pathlib import Path

from transformers import AutoFeatureExtractor


def spoken(text: str, model: str) -> dict:
    """The model's inputs."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-w", path := Path(folder) / "speech.wav", text], check=True)
        rate, samples = wavfile.read(path)
    sound = resample_poly(samples / 32768, 16_000, rate)
    return dict(AutoFeatureExtractor.from_pretrained(model)(sound, sampling_rate=16_000, return_tensors="pt"))
