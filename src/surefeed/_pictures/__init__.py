"""Decode, resize and recolour photographs with Pillow's very pixels, in less time.

- `photo.Photo` is a Pillow picture that puts its work off, so that only the pixels which are used are ever made.
- `pixels` decodes a region of a file with libjpeg-turbo, and does the rest with the compiled `kernels`.
- `library` is the way in. It compiles the kernels once for each machine, and hands them out once they are checked.
"""
