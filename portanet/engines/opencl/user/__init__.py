"""What `portanet.engines.opencl` offers to users. These modules alone, of all the engines', see tensors."""
