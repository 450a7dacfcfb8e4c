"""One block-scaled FP8 product with torch, on the GPU if there is one."""

import torch

import ferrogemm

device = "cuda" if torch.cuda.is_available() else "cpu"
m, n, k = 16, 512, 1024
a = torch.ones(m, k, device=device).to(torch.float8_e4m3fn), torch.full((m, k // 128), 0.5, device=device)
b = torch.ones(n, k, device=device).to(torch.float8_e4m3fn), torch.full((n // 128, k // 128), 0.25, device=device)
d = torch.empty(m, n, device=device, dtype=torch.bfloat16)

ferrogemm.gemm(a, b, d)

print(f"D[0, 0] = {d[0, 0].item()} on {device}")
print(ferrogemm.explain_gemm(a, b, d))
