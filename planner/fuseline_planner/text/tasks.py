"""Decides what a model does with a text, from its outputs and its companion files."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.errors import InvalidCompanion, InvalidOptions, quoted
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.signature import Signature
from fuseline_planner.contract.text import BUILT_TOKENIZER, TOKENIZER, Scoring, TextFormat, TextPlan
from fuseline_planner.graph.capture import tensors_of
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.ports import signature_of
from fuseline_planner.loading.weights import save_model
from fuseline_planner.rewriting.source import REPAIRED, Source
from fuseline_planner.text import inputs
from fuseline_planner.text.chat import chat_format, stated_context
from fuseline_planner.text.companions import Companions, ModelConfig, NoTask, TokenizerConfig
from fuseline_planner.text.pooling import append_pooling
from fuseline_planner.text.sentence_transformers import Modules, PromptConfig, SentenceConfig

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED, _LOGITS = "sentence_embedding", "logits"
_DEFAULT_LENGTH, _LONGEST = 512, 1 << 20
_SCORING: dict[str | None, Scoring] = {
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


@dataclass(frozen=True)
class TextModel:
    source: Source  # the upload, with any pooling appended
    plan: TextPlan | None = None  # None for an upload with no companion files
    format: TextFormat | None = None  # only if it has a task
    tokenizer: Path = Path()

    def deliver(self, upload: Source, bounds: Bounds, output: Path) -> TextPlan | None:
        """Checks the tokenizer against the model's tables, and completes the built folder."""
        if not (self.plan and self.plan.max_length and self.format):
            return self.plan
        length = self.plan.max_length
        if ports := self.format.inputs:
            inputs.check_vocabulary(bounds, ports, self.format.highest_id)
            length = inputs.longest(bounds, ports, length, self.format.highest_id)
        self.format.write(output)
        shutil.copyfile(self.tokenizer, output / BUILT_TOKENIZER)
        if self.source is not upload and not (output / REPAIRED).exists():
            # A worker that falls back on the source needs the pooling too.
            for file in self.source.path.parent.glob(f"{REPAIRED}*"):
                shutil.move(file, output)
        return self.plan.model_copy(update={"max_length": length})


def text_model(
    upload: Source, files: Mapping[str, Path], options: Options, scratch: Path
) -> TextModel:
    """Raises a `ModelError` for a damaged file, and for a `pooling` that can't be applied."""
    if not (files or options.pooling):
        return TextModel(upload)
    try:
        return _text_model(upload, Companions(files), options, scratch / "text")
    except NoTask as reason:
        if options.pooling:
            raise InvalidOptions(f"the model can't be pooled: {reason}") from None
        return TextModel(upload, TextPlan(reason=str(reason)))


def _text_model(upload: Source, files: Companions, options: Options, scratch: Path) -> TextModel:
    scratch.mkdir()
    tokenizer = files.tokenizer(scratch / TOKENIZER)
    highest_id = max([0, *tokenizer.get_vocab().values(), *tokenizer.encode("").ids])
    config, signature = files.read_optional("config.json", ModelConfig), signature_of(upload.model)
    sentence = files.read_optional("sentence_bert_config.json", SentenceConfig)
    outputs = _float_outputs(upload.model)
    if _scores_next_tokens(signature, outputs, highest_id) and not options.pooling:
        plan = TextPlan(tasks=("generate",), max_length=stated_context(files))
        form = TextFormat(highest_id=highest_id, chat=chat_format(files, tokenizer))
        return TextModel(upload, plan, form, scratch / TOKENIZER)
    ports = inputs.text_inputs(signature, config)
    fixed = inputs.fixed_length(signature, ports)
    plan = TextPlan(max_length=min(_stated_length(files, sentence, config), fixed or _LONGEST))
    form = TextFormat(
        highest_id=highest_id, inputs=ports, fixed_length=fixed, lowercase=sentence.do_lower_case
    )
    text = TextModel(upload, plan, form, scratch / TOKENIZER)

    if outputs.get(_LOGITS, (0, 0))[0] == 2 and not options.pooling:
        return _classifier(text, outputs[_LOGITS][1], config)
    return _embedder(text, outputs, files, options, scratch)


def _scores_next_tokens(
    signature: Signature, outputs: Mapping[str, tuple[int, int]], highest_id: int
) -> bool:
    """Whether it gives each token a score for every word, or reads what looks like a cache."""
    if outputs.keys() & {*_TOKEN_OUTPUTS, _POOLED}:
        return False
    has_cache = any(len(port.shape or ()) == 4 for port in signature.inputs)
    return any(rank == 3 and (has_cache or width > highest_id) for rank, width in outputs.values())


def _classifier(text: TextModel, width: int, config: ModelConfig) -> TextModel:
    named = config.id2label or {}
    if named and sorted(named) != list(range(width)):
        raise InvalidCompanion(
            f"'config.json' names {len(named)} labels, but the model has {width} scores;"
            " upload files that all come from the same model"
        )
    labels = tuple(str(named.get(number, f"LABEL_{number}")) for number in range(width))
    tasks = ("rerank", "classify") if width == 1 else ("classify",)
    scoring = _SCORING.get(config.problem_type, "sigmoid" if width == 1 else "softmax")
    return _with(text, {"tasks": tasks, "labels": labels}, {"output": _LOGITS, "scoring": scoring})


def _embedder(
    text: TextModel,
    outputs: Mapping[str, tuple[int, int]],
    files: Companions,
    options: Options,
    scratch: Path,
) -> TextModel:
    modules = Modules(files)
    text = _with(
        text, {"tasks": ("embed",), **_prompts(files)}, {"pools_prompt": modules.pools_prompt}
    )
    if outputs.get(_POOLED, (0, 0))[0] == 2 and not options.pooling:
        plan: dict[str, object] = {
            "dimensions": outputs[_POOLED][1],
            "normalize": bool(modules.ends_normalized),
        }
        return _with(text, plan, {"output": _POOLED})

    name = _token_output(outputs)
    if not (modes := (options.pooling,) if options.pooling else modules.pooling()):
        raise NoTask(
            "its files do not say how to pool its tokens; upload it with the option `pooling`,"
            " as in SOURCE?pooling=mean. The choices are mean, cls, last and max, and the model's"
            " card says which it was trained with"
        )
    assert text.format
    model = text.source.model.clone()
    values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    by_role = {each.role: values[each.name] for each in text.format.inputs}
    output, width = append_pooling(
        model,
        values[name],
        outputs[name][1],
        by_role.get("mask"),
        modes,
        modules.layers(),
        has_cache="cache" in by_role,
    )
    save_model(model, path := scratch / REPAIRED)
    plan = {
        "pooling": modes,
        "dimensions": width,
        "normalize": modules.ends_normalized is not False,
    }
    return _with(replace(text, source=Source(path, load_model(path))), plan, {"output": output})


def _with(text: TextModel, plan: Mapping[str, object], form: Mapping[str, object]) -> TextModel:
    assert text.plan and text.format
    return replace(
        text, plan=text.plan.model_copy(update=plan), format=text.format.model_copy(update=form)
    )


def _float_outputs(model: ir.Model) -> dict[str, tuple[int, int]]:
    """The rank and the width of those whose last axis has a fixed size."""
    inferred = tensors_of(model)
    found: dict[str, tuple[int, int]] = {}
    for value in model.graph.outputs:
        shapes = [tensor.shape] if (tensor := inferred.get(value)) else []
        for shape in (*shapes, tuple(value.shape or ())):
            is_float = value.dtype is not None and value.dtype.is_floating_point()
            if is_float and shape and isinstance(width := shape[-1], int):
                found.setdefault(value.name or "", (len(shape), width))
    return found


def _token_output(outputs: Mapping[str, tuple[int, int]]) -> str:
    by_token = [name for name, (rank, _) in outputs.items() if rank == 3 and _LOGITS not in name]
    match [name for name in _TOKEN_OUTPUTS if name in by_token] or by_token:
        case [name, *others] if name in _TOKEN_OUTPUTS or not others:
            return name
    raise NoTask(
        "it has no output 'last_hidden_state' with a vector for each token, and no 'logits' with"
        " scores for each text; export it with --task feature-extraction or text-classification"
    )


def _prompts(files: Companions) -> dict[str, object]:
    name = "config_sentence_transformers.json"
    config = files.read_optional(name, PromptConfig)
    prompts = {key: text or "" for key, text in (config.prompts or {}).items()}
    if (default := config.default_prompt_name) is not None and default not in prompts:
        raise InvalidCompanion(f"{quoted(name)} lacks its default prompt, {quoted(default)}")
    return {"prompts": prompts, "default_prompt": default}


def _stated_length(files: Companions, sentence: SentenceConfig, config: ModelConfig) -> int:
    """As sentence-transformers chooses it."""
    tokenizer = files.read_optional("tokenizer_config.json", TokenizerConfig)
    limits = (tokenizer.model_max_length, config.max_position_embeddings, config.n_positions)
    usable = [int(limit) for limit in limits if limit and 1 <= limit <= _LONGEST]
    return sentence.max_seq_length or min(usable, default=_DEFAULT_LENGTH)
