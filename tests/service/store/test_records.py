"""Records stay readable, and digests stay the same, as releases add options and fields."""

import json

import pytest

from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.store.records import BuildRecipe, Model, UploadManifest, Version, digest_of
from tests.planner.contract.test_options import LaterOptions
from tests.service.harness import ROOT

RELEASED = ROOT / "tests/fixtures/store-format-1"
UPLOAD = "0" * 64


class LaterManifest(UploadManifest):
    companions: dict[str, str] = {}  # noqa: RUF012


def released_recipes():
    records = [Model.model_validate_json(path.read_bytes()) for path in RELEASED.glob("models/*")]
    recipes = [version.recipe for record in records for version in record.versions.values()]
    assert len(recipes) == 3
    return recipes


def test_a_released_recipe_keeps_its_key_and_equals_one_with_only_the_given_options():
    for recipe in released_recipes():
        assert recipe.key() == recipe.model_dump_json()
        given = recipe.parsed_options().model_dump(mode="json", exclude_defaults=True)
        assert len(given) < len(recipe.options)
        assert BuildRecipe(upload=recipe.upload, options=given).key() == recipe.key()


def test_a_later_field_changes_only_the_digests_of_uploads_that_use_it():
    for recipe in released_recipes():
        fields = json.loads((RELEASED / "blobs" / recipe.upload).read_bytes())
        assert UploadManifest(**fields).digest() == recipe.upload
        assert LaterManifest(**fields).digest() == recipe.upload
        assert LaterManifest(**fields, companions={"a": digest_of(b"")}).digest() != recipe.upload


def test_a_later_releases_recipe_is_understood_unless_it_uses_the_later_option():
    plain = BuildRecipe(upload=UPLOAD, options=LaterOptions(tuning="off").given())
    assert plain.parsed_options() == Options(tuning="off")
    later = BuildRecipe(upload=UPLOAD, options=LaterOptions(tuning="off", novelty="on").given())
    assert later.key() != plain.key()
    with pytest.raises(ServiceError, match=r"this release doesn't know .*no option 'novelty'"):
        later.parsed_options()


def test_a_later_option_changes_only_the_keys_of_recipes_that_use_it(monkeypatch):
    def key(**options):
        return BuildRecipe(upload=UPLOAD, options=options).key()

    before = key(tuning="off")
    monkeypatch.setattr("fuseline_service.store.records.Options", LaterOptions)
    assert key(tuning="off") == key(tuning="off", novelty="off") == before
    assert key(tuning="off", novelty="on") != before


@pytest.mark.parametrize(
    ("steps", "default"),
    [
        ("add add switch:1 add delete:3", 1),
        ("add add add switch:1 add delete:4", 1),
        ("add add add switch:2 delete:2", 1),
        ("add add switch:1 delete:1", None),
        ("add add switch:1 switch:2 add delete:3", 2),
        ("add add add delete:3", 2),
        ("add begin add switch:1 finish:2", 1),
        ("add add begin switch:1 finish:3", 3),
        ("add begin add finish:2 delete:3", 2),
        ("add add unmarked_switch:1 add delete:3", 1),
        ("add add unmarked_switch:1 delete:1", None),
    ],
)
def test_a_version_that_was_rolled_back_serves_only_once_it_is_chosen_again(steps, default):
    model, recipe = Model(name="m"), BuildRecipe(upload=UPLOAD, options={})
    actions = {
        "add": lambda: model.add(Version(recipe=recipe, state="ready")),
        "begin": lambda: model.add(Version(recipe=recipe, state="building")),
        "finish": lambda number: model.settle(number, "ready"),
        "switch": model.make_default,
        "unmarked_switch": lambda number: setattr(model, "default_version", number),
        "delete": lambda number: model.remove([number]),
    }
    for action, *numbers in (step.split(":") for step in steps.split()):
        actions[action](*map(int, numbers))
    assert model.default_version == default
