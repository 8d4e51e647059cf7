"""A sampler of your own: it draws labels by how well they match the recent hidden vectors.

python docs/examples/own_sampler.py
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jslide


@dataclass(frozen=True)
class MeanQuerySampler:
    labels: int
    draws: int

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> jax.Array:
        """Each label's probability in one draw. Half is spread evenly, which bounds every label's weight."""
        query = jnp.zeros(table.shape[1]) if queries is None else queries.mean(axis=0)
        return 0.5 * jax.nn.softmax(table.astype(query.dtype) @ query) + 0.5 / self.labels

    def sample(
        self,
        tables: jax.Array,
        key: jax.Array,
        hidden: jax.Array,
        positives: jslide.SparseRows,
        row_mask: jax.Array,
    ) -> jslide.Active:
        def log_q(ids: jax.Array) -> jax.Array:
            """The log probability of being drawn at least once: 1 - (1 - p) ** draws."""
            return jnp.log(-jnp.expm1(self.draws * jnp.log1p(-tables[ids])))

        drawn = jax.random.choice(key, self.labels, (self.draws,), p=tables)
        return jslide.active_set(positives, drawn, log_q, self.labels)


def main() -> None:
    table, hidden = jnp.split(jax.random.normal(jax.random.key(0), (208, 16)), [200])  # synthetic
    jslide.check_sampler(MeanQuerySampler(labels=200, draws=50), table, hidden)
    print("The weights are unbiased.")


if __name__ == "__main__":
    main()
