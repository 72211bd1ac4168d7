"""Products on int8 tensor cores, at the accuracy of their floating type (Ozaki scheme II).

Each row of the left factor and column of the right is scaled by a power of two and rounded to
integers. Their residues modulo several coprime moduli are multiplied exactly in int8, and the
Chinese remainder theorem gives the integer product. Only that rounding is inexact.
"""
