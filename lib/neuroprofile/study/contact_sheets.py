"""A contact sheet, on which a reader can judge whether the searched transformations keep an image's class."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.arrays import evenly
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Family, Fill, StrengthFamily, change_text
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.images.catalogue import ATTACKS, CONTROL, FAMILIES, GEOMETRIC
from neuroprofile.images.corruptions import Corruption
from neuroprofile.study.names import display_name
from neuroprofile.study.pictures import Cell, image_sheet

# The columns, as multiples of a family's bound: for a family that goes both ways, and for one that does not.
TWO_SIDED = np.array([-1.5, -1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1, 1.5])
ONE_SIDED = np.array([0, 1, 2, 3, 4, 5, 6, 7.5, 9]) / 6
N_COLUMNS = len(TWO_SIDED)
_SCALES = ["scale_x", "scale_y"]


def contact_sheet(families: Mapping[str, Family], examples: Split, dataset: Dataset, fill: Fill) -> Figure:
    """A row for each family: one of `examples` under growing transformations, up to 1.5 times the family's bound.

    Captions beyond the bound are in brackets. A geometric family gets a second row, in which shifts and scalings are
    horizontal only. A user's own family stays within its grid, since it may not be defined beyond it. The attacks
    and the control are left out.
    """
    rows = []
    for name, family in families.items():
        if name in (*ATTACKS, CONTROL):
            continue
        grid = family.grid(dataset.shape)
        title = display_name(name)
        if name not in FAMILIES:
            changes = grid.iloc[evenly(range(len(grid)), N_COLUMNS)].assign(beyond=False)
        elif isinstance(family, StrengthFamily):
            changes = _strength_steps(family, grid)
        else:
            changes = _geometric_steps(grid)
        rows.append((title, family, changes))
        if name in GEOMETRIC:
            rows.append((f"{title}, second image", family, changes.assign(shift_y=0.0, scale_y=1.0)))

    cells: list[Cell] = []
    for number, (title, family, changes) in enumerate(rows):
        originals = examples[np.full(len(changes), number % len(examples))]
        same_seed = np.zeros(len(changes), int)  # a random family keeps one draw along the row
        images = TransformedInputs(originals, family, changes, fill, same_seed)[:]
        for image, change in zip(images, changes.itertuples(), strict=True):
            caption = change_text(change)
            cells.append((title, image, f"({caption})" if change.beyond else caption))
    return image_sheet(cells, dataset.values[:2], columns=N_COLUMNS)


def _strength_steps(family: StrengthFamily, grid: pd.DataFrame) -> pd.DataFrame:
    multiples = TWO_SIDED if grid.strength.min() < 0 else ONE_SIDED
    strengths = multiples * grid.strength.max()
    if isinstance(family, Corruption):
        strengths = strengths.clip(-family.max_limit, family.max_limit)
    return grid.iloc[[0] * N_COLUMNS].assign(strength=strengths, beyond=abs(multiples) > 1)


def _geometric_steps(grid: pd.DataFrame) -> pd.DataFrame:
    bounds = pd.DataFrame([grid.min() if multiple < 0 else grid.max() for multiple in TWO_SIDED])
    changes = bounds.mul(abs(TWO_SIDED), axis=0)
    changes[_SCALES] = bounds[_SCALES].pow(abs(TWO_SIDED), axis=0)  # scalings compound
    return changes.round(2).assign(beyond=abs(TWO_SIDED) > 1)
