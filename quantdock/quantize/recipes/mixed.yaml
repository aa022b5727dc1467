# Widths by layer. Each pattern is searched for in a layer's full name, and the first match wins.
method: omniquant
bits: 3
group_size: 64
layers:
  - match: 'layers\.0\.mlp\.down_proj'
    skip: true
  - match: '(q|k|v)_proj'
    bits: 4
  - match: 'down_proj'
    bits: 4
    group_size: 128
