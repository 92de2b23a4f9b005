"""Tensors, state cells, dispatch, the reverse walk and the precision slots."""
