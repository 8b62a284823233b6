"""Telling a new input from a repeat by its scores alone, since a watch keeps no input.

Every test of a stream assumes independent inputs. A camera that sends each frame five times, or a frozen one, would
otherwise give the same evidence many times over.
"""

from collections import deque

from neuroprofile.serving.watch.state import Resumable

# Both tolerances are in standard deviations of the held-out scores.
SAME_INPUT = 0.001  # rounding in a log, or another batch size, moves a score by less
SAME_SCENE = 0.2  # sensor noise seldom moves a score by more; chosen by trial
N_REMEMBERED = 25  # new inputs, which covers a short loop of frames, or cameras that take turns
STUCK_AFTER = 25  # repeats in a row: about a second of video
UNSTUCK_AFTER = 5  # new inputs, so that one noisy frame does not end the alarm


class Repeats(Resumable):
    """Finds repeated inputs, and says when the stream is stuck."""

    saved = ("latest", "fingerprints", "n_in_a_row", "n_new_needed")

    def __init__(self) -> None:
        self.latest = [-1, 0.0, 0.0]  # the prediction and the scores of the latest new input
        self.fingerprints: deque[list[int]] = deque(maxlen=N_REMEMBERED)
        self.n_in_a_row = 0
        self.n_new_needed = 0

    @property
    def is_stuck(self) -> bool:
        return self.n_new_needed > 0

    def is_new(self, prediction: int, risk: float, unfamiliarity: float) -> bool:
        """Take in a row, whose two scores are in standard deviations.

        It is a repeat if it is close to the latest new input, or equal to an earlier one.
        """
        latest_prediction, latest_risk, latest_unfamiliarity = self.latest
        is_same_scene = (
            prediction == latest_prediction
            and abs(risk - latest_risk) <= SAME_SCENE
            and abs(unfamiliarity - latest_unfamiliarity) <= SAME_SCENE
        )
        fingerprint = [int(risk / SAME_INPUT), int(unfamiliarity / SAME_INPUT), prediction]
        if is_same_scene or fingerprint in self.fingerprints:
            self.n_in_a_row += 1
            if self.n_in_a_row >= STUCK_AFTER:
                self.n_new_needed = UNSTUCK_AFTER
            return False
        self.latest = [prediction, risk, unfamiliarity]
        self.fingerprints.append(fingerprint)
        self.n_in_a_row = 0
        self.n_new_needed = max(0, self.n_new_needed - 1)
        return True
