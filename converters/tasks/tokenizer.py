"""Reads a tokenizer and its longest input from a model's files, as transformers would, without transformers."""

from typing import Any

from msgspec import Struct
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
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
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
    if "tokenizer.json" in files:
        try:
            tokenizer = Tokenizer.from_str(files.text("tokenizer.json"))
        except TaskError:
            raise
        except Exception as error:  # The library raises a bare Exception.
            raise TaskError(f"'tokenizer.json' cannot be read ({error}); download it again") from None
        if _CONFIG_FILE not in files:
            return tokenizer
    elif "vocab.txt" in files and family == "Bert":
        files.path(_CONFIG_FILE)  # Only that file says whether the model is cased.
        tokenizer = _bert_tokenizer(files)
    else:
        raise TaskError(
            "the model has no tokenizer.json, and no vocab.txt of BERT's kind; give the tokenizer.json that "
            "AutoTokenizer's save_pretrained writes"
        )
    _apply_config(tokenizer, family, config)
    return tokenizer


def lower_cased(tokenizer: Tokenizer) -> None:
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
    elif family == "Roberta":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.add_prefix_space))
    elif family == "XLMRoberta":
        scheme = "never" if config.add_prefix_space is False else "always"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
    for _, token in sorted(config.added_tokens_decoder.items()):
        tokenizer.add_tokens(
            [AddedToken(**{name: getattr(token, name) for name in _Token.__struct_fields__})]
        )


def _bert_tokenizer(files: Companions) -> Tokenizer:
    lines = files.text("vocab.txt").removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    given: dict[str, Any] = {}
    for name in (_CONFIG_FILE, "special_tokens_map.json"):
        given |= files.read_or_defaults(name, dict[str, Any])
    special = {}
    for role in ("unk", "sep", "pad", "cls", "mask"):
        token = given.get(f"{role}_token", f"[{role.upper()}]")
        special[role] = str(token.get("content") if isinstance(token, dict) else token)
        if special[role] not in vocabulary:
            raise TaskError(f"vocab.txt lacks the token {special[role]!r}; give the model's tokenizer.json")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special["unk"]))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sep, cls = special["sep"], special["cls"]
    tokenizer.post_processor = processors.BertProcessing((sep, vocabulary[sep]), (cls, vocabulary[cls]))
    tokenizer.add_special_tokens(list(special.values()))
    if "added_tokens_decoder" not in given:
        added = files.read_or_defaults("added_tokens.json", dict[str, int])
        tokenizer.add_tokens(
            [token for token in sorted(added, key=added.__getitem__) if token not in vocabulary]
        )
    return tokenizer
