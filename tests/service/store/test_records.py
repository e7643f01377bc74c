"""Records stay readable, and digests stay the same, as releases add options and fields."""

import json

import pytest

from fuseline_planner.contract.options import Options
from fuseline_service.errors import ServiceError
from fuseline_service.store.records import BuildRecipe, Model, UploadManifest, digest_of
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
