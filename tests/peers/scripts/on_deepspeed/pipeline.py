"""A Llama or a BLOOM in DeepSpeed's PipelineModule."""

from common import gather
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

from on_deepspeed import engines
from on_deepspeed.layers import Embedding, Head, TransformerLayer, norm
from on_deepspeed.tensor_parallel import TP, cross_entropy


def stateless(x):
    """Take a layer's number and write no file, as Megatron's casts and transposes do."""
    return x


def layers(spec):
    blocks = [LayerSpec(TransformerLayer, spec) for _ in range(spec.layers)]
    if spec.family == "llama":
        return [stateless, LayerSpec(Embedding, spec), *blocks, norm(spec), LayerSpec(Head, spec), stateless]
    first, last = (
        TiedLayerSpec("embed", Embedding, spec, forward_fn=forward, tied_weight_attr="word_embeddings_weight")
        for forward in (None, Embedding.logits)
    )
    return [stateless, first, stateless, *blocks, stateless, norm(spec), last, stateless]


class Pipeline(PipelineModule):
    def __init__(self, spec):
        topology = PipeModelDataParallelTopology(num_pp=spec.pp, num_mp=spec.tp, num_dp=spec.dp)
        TP.join(topology.get_axis_comm_lists("model"))
        super().__init__(layers(spec), topology=topology, loss_fn=self.loss_of, partition_method=spec.partition)
        self.spec = spec

    def loss_of(self, logits, labels):
        return cross_entropy(logits, labels, self.spec.vocab)

    def groups(self):
        decay, rest = engines.decay_groups(self)
        if self.spec.family == "llama":
            return [decay, rest]
        half = len(decay["params"]) // 2  # BLOOM's run halved its first group
        return [{"params": decay["params"][:half]}, {"params": decay["params"][half:]}, rest]

    def whole_names(self):
        """Yield each parameter under its own name, and under that of its layer's file, which differs if it is tied."""
        yield from self.named_parameters()
        for number, layer in enumerate(self.forward_funcs, self.parts[self.stage_id]):
            if layer in self.tied_modules.values():
                yield from layer.named_parameters(str(number))

    def loss(self, tokens):
        x = tokens[:, :-1]
        for stage in range(self.num_stages):
            y = self(x) if stage == self.stage_id else None
            if stage == self.stage_id == self.num_stages - 1:
                y = self.loss_of(y, tokens[:, 1:])
            x = next(value for value in gather(y) if value is not None)
        return x

    def train_step(self, engine, tokens):
        batches = [(tokens[:, :-1].clone(), tokens[:, 1:].clone()) for _ in range(self.spec.accumulation)]
        return float(engine.train_batch(iter(batches)))
