"""Back ends for vLLM and SGLang. The distribution `ferrogemm-deep-gemm` has the engines load them."""
