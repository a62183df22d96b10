"""Finds the sentences nearest in meaning to a question, with MiniLM's ONNX file as it is published.

Usage: python examples/sentence_search.py [QUESTION ...] [--budget 2m]
Needs the onnx extra and transformers, for its tokenizer. The files come from Hugging Face.
One network serves every batch and length.
"""

import argparse
from contextlib import nullcontext

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import autotune

MODEL, MOST_SENTENCES, MOST_TOKENS = "Xenova/all-MiniLM-L6-v2", 4, 64
SENTENCES = [
    "Knead the dough, and let it rise overnight.",
    "The night train to Vienna leaves from the last platform, a few minutes after ten.",
    "Cats sleep for most of the day.",
    "A graphics card multiplies large matrices much faster than a processor does.",
    "Tomatoes want sun, and water at their roots.",
    "The central bank raised its rates again.",
]
QUESTIONS = [
    "How do I bake bread?",
    "Which hardware is best for training a neural network?",
    "Is borrowing dearer now?",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="*", default=QUESTIONS)
parser.add_argument("--budget", help="the time to tune for first, such as 2m")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
path = hf_hub_download(MODEL, "onnx/model.onnx")
shapes = {"input_ids": (f"1..{MOST_SENTENCES}", f"1..{MOST_TOKENS}")}

if options.budget:
    with autotune.collect():  # no warning that it is not tuned yet
        tasks = autotune.load_model(path, shapes=shapes).tasks
    autotune.tune(tasks, time_budget=options.budget, log="minilm.log")
with autotune.apply_best("minilm.log") if options.budget else nullcontext():
    network = autotune.load_model(path, shapes=shapes)


def embed(texts: list[str]) -> np.ndarray:
    """The mean of each text's tokens, at a length of one."""
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="np")
    [tokens] = network(**inputs)
    sums = (tokens * inputs["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


index = np.vstack([embed(SENTENCES[at : at + MOST_SENTENCES]) for at in range(0, len(SENTENCES), MOST_SENTENCES)])
for question in options.questions:
    similarities = index @ embed([question])[0]
    print(f"{question}\n  {similarities.max():.2f}  {SENTENCES[similarities.argmax()]}")
