"""`python -m recurra`, which is also how torchrun starts it."""

from recurra.cli import main

main()
