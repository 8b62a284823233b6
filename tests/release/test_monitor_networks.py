"""The monitor's defaults were chosen for one wide ReLU layer. They must serve other networks too."""

import pandas as pd
import pytest

from neuroprofile.cli import main

pytestmark = pytest.mark.release
SIZES = "train_size=15000 test_size=5000 epochs=3 contest_size=500 contest_sets=five baselines=fast evasion_size=0"


@pytest.mark.parametrize("network", ["width=128", "batch_norm=true"])
def test_on_a_briefly_trained_network_the_shipped_monitor_beats_the_distance_on_every_set_of_rotations(
    network, tmp_path
):
    settings = ["seed=11", network, *SIZES.split()]
    assert main(["run", "--out", str(tmp_path), "--stages", "01-03,08", "--set", *settings]) == 0
    table = pd.read_csv(tmp_path / "tables/detectors.csv").set_index(["detector", "set"])
    print(table.auroc.unstack().loc[["monitor", "monitor_untuned", "distance"]].round(3).to_string())
    lead = table.loc["distance"]  # each difference is the monitor's AUROC minus the distance's
    assert (lead.difference_low[["mean", "rotation_smallest", "rotation_random"]] > 0).all()
    # No interval for this set: a briefly trained network has only a handful of confident failures.
    assert lead.difference["rotation_confident"] > 0
    # Tuning hurts these networks, so the monitor must not be significantly worse than with fixed weights.
    assert table.difference_high["monitor_untuned", "mean"] >= 0


@pytest.mark.parametrize("seed", [0, 11])
def test_with_layers_it_knows_noise_on_the_studys_network(seed, tmp_path):
    sizes = ["contest_sets=five", "baselines=fast", "evasion_size=0"]
    assert main(["run", "--out", str(tmp_path), "--stages", "01-03,08", "--set", f"seed={seed}", *sizes]) == 0
    aurocs = pd.read_csv(tmp_path / "tables/detectors.csv").pivot(
        index="detector", columns="set", values="auroc"
    )
    print(aurocs.round(4).to_string())
    assert aurocs.noise.monitor >= 0.99 and aurocs["mean"].monitor >= 0.975
