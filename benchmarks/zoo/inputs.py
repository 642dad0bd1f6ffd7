"""Realistic inputs for the zoo's models: photographs, sentences and speech. Runs in the exporters' venv."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images

Tensors = dict[str, np.ndarray]

PIPER = "rhasspy/piper-voices", "en/en_US/john/medium/en_US-john-medium.onnx"
SENTENCE = "The ferry leaves the north pier at seven, and reaches the island before noon."
PASSAGE = " ".join([SENTENCE, "Tickets are sold on board, and bicycles travel free in winter."] * 11)
PHONEMES = "ðə fˈɛɹi lˈiːvz ðə nˈɔːɹθ pˈɪɹ æt sˈɛvən, ænd ɹˈiːtʃᵻz ðɪ ˈaɪlənd bᵻfˌoːɹ nˈuːn."  # noqa: RUF001


def photographs(rows: int, height: int, width: int) -> Tensors:
    """Returns scikit-learn's two sample photographs in turn, scaled as for ImageNet."""
    images = [Image.fromarray(image).resize((width, height)) for image in load_sample_images().images]
    pixels = np.stack([images[row % len(images)] for row in range(rows)]) / 255
    scaled = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)}


def tokens(repository: str, texts: Sequence[Any], *names: str) -> Tensors:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    encoded = tokenizer(list(texts), padding=len(texts) > 1, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in names}


def piper_request(phonemes: str) -> Tensors:
    """Returns a request with both noise scales at 0, so that the voice gives one answer."""
    table = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def speech(seconds: int) -> np.ndarray:
    """Returns a sentence at 16 kHz, repeated or cut to this length."""
    return np.resize(_spoken_sentence(), seconds * 16_000)


@cache
def _spoken_sentence() -> np.ndarray:
    voice = onnxruntime.InferenceSession(hf_hub_download(*PIPER), providers=["CPUExecutionProvider"])
    samples = voice.run(None, piper_request(PHONEMES))[0].ravel()
    return resample_poly(samples, 16_000, 22_050).astype(np.float32)
