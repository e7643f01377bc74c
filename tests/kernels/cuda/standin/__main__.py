from tests.kernels.cuda.standin import library

print(library())
