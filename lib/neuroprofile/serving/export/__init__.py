"""Exporting a classifier together with its error model, as one ONNX file that runs without this library.

`guarded_model` assembles the graph and checks it. Its two main parts mirror the library: `network` does what
`Classifier.trace` does, and `risk` what the error model does. `graph` writes the nodes, and `file` the file.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from neuroprofile.checks import needing
from neuroprofile.data.dataset import Split
from neuroprofile.serving.scoring import Scorer
from neuroprofile.serving.sources import require_spare


def export(
    scorer: Scorer,
    path: Path,
    *,
    max_error: float,
    max_missed: Mapping[int, float],
    test: Split,
    audit_id: str,
    protected: Sequence[Path],
) -> None:
    """Write the ONNX file, if it gives the same predictions and risks as `scorer`.

    Args:
        scorer: holds the classifier and the fitted error model.
        path: the file to write. Weights over 2 GB go into a second file, whose name ends in ".data".
        max_error: the error rate among accepted predictions that the file's default threshold aims at.
        max_missed: by output index, the share of a class that this threshold may accept under another class.
        test: labelled images, on some of which the file is checked.
        audit_id: identifies the audit in the file's metadata.
        protected: files that must not be overwritten.
    """
    for file in (path, path.with_name(f"{path.name}.data")):
        require_spare("The export", file, protected)
    with needing("export"):
        from neuroprofile.serving.export.guarded_model import write
    try:
        write(scorer, path, max_error=max_error, max_missed=max_missed, test=test, audit_id=audit_id)
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:  # exporters, the checker and the runtime each have kinds of their own
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise ValueError(
            f"The model cannot be exported ({cause}). Convert it to a float32 ONNX file "
            "yourself, and audit that file."
        ) from error
