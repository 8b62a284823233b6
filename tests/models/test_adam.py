import numpy as np

from neuroprofile.models.keras import FusedAdam, keras, tf


def test_it_takes_the_steps_of_the_adam_in_keras():
    generator = np.random.default_rng(0)
    start = generator.normal(size=(5, 3)).astype(np.float32)
    gradients = (generator.normal(size=(20, 5, 3)) * [1, 1e-3, 1e-7]).astype(np.float32)

    def after(kind):
        weights, optimizer = keras.Variable(start), kind(keras.optimizers.schedules.CosineDecay(0.1, 20))
        for gradient in gradients:
            optimizer.apply([tf.constant(gradient)], [weights])
        return weights.numpy()

    ours = after(FusedAdam)
    np.testing.assert_allclose(ours, after(keras.optimizers.Adam), atol=1e-4)
    assert abs(ours - start).mean() > 0.1
