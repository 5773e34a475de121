"""The default questions, each with the passage that answers it.

The labels are model-labelled. They were fixed before any retrieval was run, so leave them as they are when
retrieval changes: a question reworded until it is found measures nothing.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LabelledQuestion:
    """The expected passage is any one from `topic` of the language reference that holds `phrase`."""

    text: str
    topic: str
    phrase: str


QUESTIONS = tuple(
    LabelledQuestion(*row)
    for row in (
        ("What happens to assert statements when Python runs with -O?", "assert", "emits no code"),
        ("Does a loop's else clause run after a break?", "break", "skipping the optional"),
        ("What is the pass statement good for?", "pass", "useful as a placeholder"),
        ("Can a lambda contain statements?", "lambda", "cannot contain statements"),
        ("Which built-in values count as false?", "truth", "constants defined to be false"),
        ("When are a function's default arguments evaluated?", "function", "evaluated from left to right"),
        ("What does a function return if return has no value?", "return", "is substituted"),
        ("How do I rebind a variable of an enclosing function?", "nonlocal", "nearest enclosing scope"),
        ("What does a bare raise with no argument do?", "raise", "re-raises the"),
        ("What happens when zero is raised to a negative power?", "power", "to a negative power"),
        ("How are names that start with two underscores mangled?", "atom-identifiers", "class name"),
        ("Is NaN equal to itself?", "comparisons", "not equal to themselves"),
        ("Which sign does the result of the modulo operator have?", "binary", "same sign as its second"),
        ("How can a context manager suppress an exception?", "context-managers", "return a true value"),
        ("Which value wins when a dict literal repeats a key?", "dict", "Clashes between duplicate keys"),
        ("Can an object's identity change after it is created?", "objects", "never changes once"),
        ("What does continue do inside a loop?", "continue", "continues with the next cycle"),
        ("What does deleting a name do?", "del", "removes the binding"),
        ("How do I assign to a module-level variable in a function?", "global", "to a global variable"),
        ("What arithmetic is a right shift by n bits equal to?", "shifting", "right shift by"),
        ("What is the bitwise inversion of an integer x?", "unary", "-(x+1)"),
        ("Is there a limit on the length of an integer literal?", "integers", "no limit for the length"),
        ("How do I write a complex number with a nonzero real part?", "imaginary", "nonzero real part"),
        ("Does x += 1 change the object in place?", "augassign", "rather than creating a new object"),
        ("Does 'x or y' evaluate y when x is true?", "booleans", '"x or y" first evaluates'),
        ("When is __getattr__ called?", "attribute-access", "default attribute access fails"),
        ("Why would a class declare __slots__?", "attribute-access", "space saved"),
        ("What happens to hashing if a class defines only __eq__?", "customization", "implicitly set to"),
        ("What if a finally clause executes a return?", "try", "saved exception is discarded"),
        ("When is UnboundLocalError raised?", "naming", "has not yet been bound"),
        ("Which names does 'from module import *' bind?", "import", "all public names"),
        ("How are backslashes treated in a raw string?", "strings", "treat backslashes as literal"),
        (
            "How do I remove whitespace from the end of a string?",
            "string-methods",
            "with trailing characters",
        ),
        ("How do I format a number with thousands separators?", "formatstrings", "comma for a thousands"),
        ("Do dictionaries keep their keys in order?", "typesmapping", "preserve insertion order"),
        ("Is list sorting stable?", "typesseq", "guaranteed to be stable"),
        ("How do I enter the debugger from running code?", "debugger", "break into the debugger"),
        ("Which class does a class with no bases inherit from?", "class", "without an inheritance list"),
        ("How do I write a tuple with one item?", "exprlists", "trailing comma is required"),
        ("What does the loop variable hold after a for loop ends?", "for", "not deleted when the loop"),
    )
)
