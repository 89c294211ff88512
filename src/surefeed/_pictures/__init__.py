"""Decode, resize and recolour photographs with Pillow's very pixels, in less time.

- `photo.Photo` is a Pillow picture that puts its work off, so that only the pixels which are used are ever made.
- `jpeg` decodes a region of a file with libjpeg-turbo, and `pixels` does the rest with the compiled `kernels`.
- `machine_code` compiles those once for each machine, in a process of its own, and loads them without Numba.
- `library` is the way in. It hands out the kernels once they are there, and `check` has compared them with Pillow.
"""
