"""PaddlePaddle: paddle.save files, fleet's per-rank files, distributed checkpoints and static graphs."""
