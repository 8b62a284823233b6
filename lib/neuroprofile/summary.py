"""How the library's objects show themselves, in a terminal and in a notebook."""

from abc import ABC, abstractmethod
from html import escape


class Summarised(ABC):
    @abstractmethod
    def _summary(self) -> dict[str, str]:
        """A few facts about this object, by name."""

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}: {value}" for name, value in self._summary().items())
        return f"<{type(self).__name__} {facts}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td></tr>'
            for name, value in self._summary().items()
        )
        title = f"<caption><b>{type(self).__name__}</b></caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{title}{rows}</table>'
