import numpy as np
import onnx
import pytest

from tests.planner.building import Workshop, parse


def lower_caser(locale=None):
    given = f', locale = "{locale}"' if locale else ""
    normalise = f'StringNormalizer<case_change_action = "LOWER"{given}>'
    return parse(f"(string[n] x) => (string[n] y) {{ y = {normalise}(x) }}")


@pytest.mark.parametrize("locale", [None, "en_US", "de_DE.UTF-8"])
@pytest.mark.parametrize("our_kernels", [True, False])
def test_letters_of_any_script_are_lowered_with_the_c_locale_alone(tmp_path, locale, our_kernels):
    shop = Workshop(tmp_path, lower_caser(locale))
    shop.build()
    (node,) = onnx.load(shop.output / "model.onnx").graph.node
    assert onnx.helper.get_node_attr_value(node, "locale") == b"C.UTF-8"
    texts = np.array(["RED Fox", "ÉTÉ", "ΣΟΦΙΑ", "ДОМ"], object)
    result = shop.runner(our_kernels=our_kernels).run({"x": texts})
    assert result.outputs["y"].tolist() == ["red fox", "été", "σοφια", "дом"]


def test_the_c_locale_is_kept_since_it_changes_ascii_letters_alone(tmp_path):
    shop = Workshop(tmp_path, lower_caser("C"))
    shop.build()
    assert shop.runner().run({"x": np.array(["ÉTÉ"], object)}).outputs["y"].tolist() == ["ÉtÉ"]
