"""Lets StringNormalizer run on a host that has only the C locales, as most images do.

ONNX Runtime opens the node's locale, by default en_US.UTF-8, to change the case of letters. C.UTF-8
changes them in the same way as that of every language but those with a dotless i.
"""

import re

import onnx_ir as ir

_EVERYWHERE = "C.UTF-8"
_DOTLESS_I = ("az", "crh", "ku", "tr", "tt")


def needing_a_locale(model: ir.Model) -> list[ir.Node]:
    """The nodes that ask for a locale which a host may lack, and can do without it."""
    return [
        node
        for node in model.graph.all_nodes()
        if (node.domain, node.op_type) == ("", "StringNormalizer")
        and (language := re.match("[a-z]{2,3}(?![a-z])", _locale(node)))
        and language[0] not in _DOTLESS_I
    ]


def use_c_locale(model: ir.Model) -> None:
    """Changes the model in place."""
    for node in needing_a_locale(model):
        node.attributes["locale"] = ir.AttrString("locale", _EVERYWHERE)


def _locale(node: ir.Node) -> str:
    return node.attributes.get_string("locale") or "en_US"
