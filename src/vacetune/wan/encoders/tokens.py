"""Turning captions into token ids, and counting their tokens."""

from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from vacetune.errors import UserError
from vacetune.wan.settings import TEXT_TOKENS, ModelConfig
from vacetune.wan.weights.folder import ModelFolder

BYTES_IN_A_TOKEN = 4


def load_tokenizer(file: Path) -> Callable[[str], list[int]]:
    """Returns a function that gives the token ids of a caption.

    The caption is cleaned as Wan cleans it. The ids are cut to the model's limit, with the closing token and no
    padding.
    """
    from vacetune.wan.stock import HuggingfaceTokenizer, basic_clean, whitespace_clean

    if file.suffix == ".model":
        converted = HuggingfaceTokenizer(str(file.parent), seq_len=TEXT_TOKENS, clean="whitespace")
        return lambda caption: converted(caption, padding=False)[0].tolist()
    # Not through transformers 5, which rebuilds a T5 tokenizer without its byte fallback and with another unknown id.
    tokenizer = _read(file)
    tokenizer.enable_truncation(TEXT_TOKENS)
    return lambda caption: tokenizer.encode(whitespace_clean(basic_clean(caption))).ids


def token_counter(model: ModelConfig) -> Callable[[str], int]:
    """Returns a function that counts a caption's tokens, without truncation.

    It uses the tokenizer if its JSON file is on the disk, and otherwise estimates from the caption's length.
    """
    files = ModelFolder(model, model.local_folder).files("tokenizer")
    if files and files[0].suffix == ".json" and files[0].exists():
        tokenizer = _read(files[0])
        return lambda caption: len(tokenizer.encode(" ".join(caption.split())))
    return lambda caption: len(caption.encode()) // BYTES_IN_A_TOKEN + 1


def _read(file: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{file} can't be read as a tokenizer ({error}). Download it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
