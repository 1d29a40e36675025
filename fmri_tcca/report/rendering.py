"""Rendering of the Jinja templates."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template_name: str, **variables: Any) -> str:
    """Render the template `template_name`, escaping all `variables` so that a file name cannot inject HTML."""
    environment = Environment(
        loader=PackageLoader("fmri_tcca.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    # This also replaces Jinja's default of sorting the keys, so they keep their insertion order.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(template_name).render(**variables)
