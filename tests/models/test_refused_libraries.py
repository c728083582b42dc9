"""An input from a library that fpar cannot split gets an error that names the remedy."""

import pytest
import torch
from torch import nn

import fpar
from tests.helpers import CPUS, randn, same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch_geometric needs TorchScript")
def test_a_batch_of_graphs_is_pointed_to_items():
    from torch_geometric.data import Batch, Data

    graphs = [Data(x=randn(nodes, 2)) for nodes in range(1, 8)]
    with pytest.raises(TypeError, match='list of its samples, pass in_dims="items"'):
        fpar.data_parallel(lambda _, batch: batch.x, (), Batch.from_data_list(graphs), CPUS)
    nodes = lambda _, graphs: Batch.from_data_list(graphs).x
    same(fpar.data_parallel(nodes, (), graphs, CPUS, in_dims="items"), nodes((), graphs))


@pytest.mark.parametrize("part", [lambda wrapper: wrapper, lambda wrapper: wrapper._module])
def test_opacus_is_pointed_to_per_sample_gradients(part):
    from opacus import GradSampleModule

    wrapper = GradSampleModule(nn.Sequential(nn.Linear(2, 2)))
    model = part(wrapper)
    with pytest.raises(TypeError, match=r"Opacus.*vmap\(grad\(loss\)\).*per-sample gradient"):
        fpar.data_parallel(
            fpar.functional(model), dict(model.named_parameters()), torch.ones(7, 2), CPUS
        )
