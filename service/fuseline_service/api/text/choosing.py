"""Which models have which text tasks."""

from fuseline_planner.contract.text import Task, TextPlan
from fuseline_service.errors import ServiceError
from fuseline_service.models.registry import ModelRegistry

_ROUTES: dict[Task, str] = {
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/predict",
    "generate": "/v1/completions",
}
_NO_FILES = (
    "it was uploaded without its tokenizer; upload the exporter's folder or a hub name, as in"
    " `fuseline upload FOLDER`"
)


def tasks_by_model(registry: ModelRegistry) -> dict[str, tuple[Task, ...]]:
    """The text tasks of each model's default version, for the models that have any."""
    return {
        model.name: text.tasks
        for model, number, deployment in registry.deployments()
        if model.is_resident(number)
        and deployment.built
        and (text := deployment.built.plan.text)
        and text.tasks
    }


def only_model(registry: ModelRegistry, task: Task) -> str:
    """The model for a request that names none. Raises if several have the task."""
    names = [name for name, tasks in tasks_by_model(registry).items() if task in tasks]
    if len(names) > 1:
        listed = ", ".join(map(repr, names[:10]))
        message = f"{len(names)} models can {task} ({listed}); name one as `model`"
        raise ServiceError("invalid_request", message)
    if names:
        return names[0]
    registry.check_restored()
    if len(models := registry.models()) == 1:  # so that the answer says what it lacks
        return models[0].name
    raise ServiceError("model_not_found", f"no model can {task}; GET /models lists their tasks")


def check_task(name: str, text: TextPlan | None, task: Task) -> TextPlan:
    if text and task in text.tasks:
        return text
    if text and text.tasks:
        own = text.tasks[0]
        cause = f"its task is to {own}, at POST {_ROUTES[own]}"
        if (task, own) == ("rerank", "classify"):
            cause = f"it has {len(text.labels)} labels, and a reranker has one; use POST /predict"
    else:
        cause = text.reason if text and text.reason else _NO_FILES
    raise ServiceError("unsupported_task", f"model {name!r} can't {task}: {cause}")
