"""Walk what a policy holds, and tell which part of that its code names.

`parts` says what any object consists of. `structure` walks all of that, and `reach` only what the names in the code
lead to. `pruning` then decides what a copy takes along, for the private copy and for a worker's snapshot alike. Each
container, array or table of attributes that a walk finds is called a `Holder`.
"""
