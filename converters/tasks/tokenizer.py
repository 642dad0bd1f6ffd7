"""Reads a tokenizer and its longest input from a model's files, as transformers would, without transformers."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct, structs
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from converters.errors import TaskError
from converters.tasks.companions import Companions, ModelConfig
from engines.task_spec import Side

_CONFIG_FILE = "tokenizer_config.json"
_NO_LIMIT = 1 << 24
"""transformers writes 1e30 for a length that it does not know."""
_BERT_CLASSES = frozenset({"Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert"})
_CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(
        ("bert", "convbert", "distilbert", "electra", "ernie", "mobilebert", "nomic_bert"), "Bert"
    ),
    "gpt2": "GPT2",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "t5": "T5",
    "xlm-roberta": "XLMRoberta",
}
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_COUNT_FROM_PADDING_ID = frozenset(
    {"camembert", "data2vec-text", "longformer", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta"}
)
"""The model types whose first token takes the position after the padding token's id."""


class _Token(Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class TokenizerConfig(Struct, frozen=True):
    tokenizer_class: str = ""
    model_max_length: int | float | None = None
    max_len: int | float | None = None
    truncation_side: Side | None = None
    do_lower_case: bool = True
    tokenize_chinese_chars: bool = True
    strip_accents: bool | None = None
    add_prefix_space: bool | None = None
    model_input_names: list[str] | None = None
    added_tokens_decoder: dict[int, _Token] = {}


def tokenizer_config(files: Companions) -> TokenizerConfig:
    config = files.read_or_defaults(_CONFIG_FILE, TokenizerConfig)
    if _CONFIG_FILE in files and files.read(_CONFIG_FILE, dict[str, Any]).get("split_special_tokens"):
        raise TaskError(f"{_CONFIG_FILE} sets split_special_tokens, which is not implemented; unset it")
    return config


def max_tokens(files: Companions, model: ModelConfig, stated: int | None, given: int | None) -> int:
    """Returns the longest input: the user's, or the one that sentence-transformers states, or the tokenizer's.

    It never passes the model's table of positions.
    """
    config, positions = tokenizer_config(files), model.max_position_embeddings or model.n_positions or 0
    if positions > 0 and model.model_type in _COUNT_FROM_PADDING_ID:
        positions -= model.pad_token_id + 1
    if given is not None and 0 < positions < given:
        raise TaskError(f"max_tokens is {given}, and the model has {positions} positions; lower it")
    wanted = given or stated or config.model_max_length or config.max_len or 0
    if not (limits := [int(limit) for limit in (wanted, positions) if 0 < limit < _NO_LIMIT]):
        raise TaskError("the model's files do not say how long an input may be; set `max_tokens`")
    return min(limits)


def truncation_side(files: Companions, tokenizer: Tokenizer) -> Side:
    saved: Side = (tokenizer.truncation or {}).get("direction", "right")
    return tokenizer_config(files).truncation_side or saved


def read_tokenizer(files: Companions, model: ModelConfig) -> Tokenizer:
    config = tokenizer_config(files)
    named = (config.tokenizer_class or model.tokenizer_class).removesuffix("Fast").removesuffix("Tokenizer")
    family = "Bert" if named in _BERT_CLASSES else named or _CLASS_BY_MODEL_TYPE.get(model.model_type, "")
    special = (_BERT_TOKENS if family == "Bert" else {}) | _special_tokens(files)
    if "tokenizer.json" in files:
        try:
            tokenizer = Tokenizer.from_str(files.text("tokenizer.json"))
        except TaskError:
            raise
        except Exception as error:  # The library raises a bare Exception.
            raise TaskError(f"'tokenizer.json' cannot be read ({error}); download it again") from None
        if _CONFIG_FILE not in files:
            return tokenizer
        if family == "Bert":
            _check_has_berts_tokens(tokenizer, special, "tokenizer.json")
    elif "vocab.txt" in files and family == "Bert":
        files.path(_CONFIG_FILE)  # Only that file says whether the model is cased.
        tokenizer = _word_pieces(files, special["unk_token"])
        _check_has_berts_tokens(tokenizer, special, "vocab.txt")
    else:
        raise TaskError(
            "the model has no tokenizer.json, and no vocab.txt of BERT's kind; give the tokenizer.json that "
            "AutoTokenizer's save_pretrained writes"
        )
    _apply_config(tokenizer, family, config)
    _add_tokens(tokenizer, files, config, special.values())
    if family == "Bert":
        sep, cls = (
            (token, tokenizer.token_to_id(token)) for token in (special["sep_token"], special["cls_token"])
        )
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
    return tokenizer


def check_vocabulary(tokenizer: Tokenizer, model: ModelConfig) -> None:
    """Raises for a tokenizer that cannot be the model's. A table is often padded, but never to twice its size."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    if model.vocab_size and not size <= model.vocab_size < 2 * tokenizer.get_vocab_size():
        raise TaskError(
            f"the tokenizer has {size:,} tokens, and config.json has a vocab_size of {model.vocab_size:,}; give "
            "the tokenizer that the model was trained with"
        )


def add_lowercasing(tokenizer: Tokenizer) -> None:
    """Makes the tokenizer start by lowering case, as `do_lower_case` of sentence-transformers does."""
    steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _apply_config(tokenizer: Tokenizer, family: str, config: TokenizerConfig) -> None:
    """transformers builds these steps from the class and tokenizer_config.json, whatever tokenizer.json says."""
    if family in ("Bert", "MPNet"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            clean_text=True,
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strip_accents,
            lowercase=config.do_lower_case,
        )
    elif family in ("GPT2", "Roberta"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.add_prefix_space))
    elif family in ("T5", "XLMRoberta"):
        scheme = "never" if family == "XLMRoberta" and config.add_prefix_space is False else "always"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )


def _special_tokens(files: Companions) -> dict[str, str]:
    """Returns the special tokens that the configs name, by their roles. Those with no role are numbered."""
    given = files.read_or_defaults(_CONFIG_FILE, dict[str, Any])
    if "added_tokens_decoder" not in given:
        given |= files.read_or_defaults("special_tokens_map.json", dict[str, Any])
    extra = given.get("extra_special_tokens") or given.get("additional_special_tokens")
    named = {key: token for key, token in given.items() if key.endswith("_token")}
    if isinstance(extra, dict):
        named |= extra
    elif isinstance(extra, list):
        named |= {str(index): token for index, token in enumerate(extra)}
    texts = {
        role: token.get("content") if isinstance(token, dict) else token for role, token in named.items()
    }
    return {role: text for role, text in texts.items() if isinstance(text, str)}


def _add_tokens(
    tokenizer: Tokenizer, files: Companions, config: TokenizerConfig, special: Collection[str]
) -> None:
    """Adds the tokens that are kept whole wherever they stand in a text, in the order of their ids."""
    for _, token in sorted(config.added_tokens_decoder.items()):
        tokenizer.add_tokens([AddedToken(**structs.asdict(token))])
    added = {} if config.added_tokens_decoder else files.read_or_defaults("added_tokens.json", dict[str, int])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for text in (*sorted(added, key=added.__getitem__), *special):
        if text not in known:
            tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=text not in special)])


def _word_pieces(files: Companions, unknown_token: str) -> Tokenizer:
    lines = files.text("vocab.txt").removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown_token))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _check_has_berts_tokens(tokenizer: Tokenizer, special: Mapping[str, str], file: str) -> None:
    for role in ("unk_token", "sep_token", "cls_token"):
        if tokenizer.token_to_id(special[role]) is None:
            raise TaskError(
                f"{file} lacks the token {special[role]!r}, which {_CONFIG_FILE} calls for; give the files that "
                "AutoTokenizer's save_pretrained writes"
            )
