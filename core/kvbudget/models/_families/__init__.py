"""The model families, by ``model_type``. A new family is one entry in its lineage's file.

Defaults are those of the family's configuration class in transformers, for the fields that
published configs leave out.
"""

from kvbudget.models._families import (
    cohere,
    deepseek,
    gemma,
    glm,
    gpt,
    granite,
    kimi,
    llama,
    minimax,
    mistral,
    nemotron,
    phi,
    qwen,
)
from kvbudget.models._family import Family

_LINEAGES = (
    *(cohere, deepseek, gemma, glm, gpt, granite, kimi),
    *(llama, minimax, mistral, nemotron, phi, qwen),
)

FAMILIES: dict[str, Family] = {
    name: family for lineage in _LINEAGES for name, family in lineage.FAMILIES.items()
}
