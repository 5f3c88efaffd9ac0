"""Printing results in the form that the manual uses."""


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table, each as soon as it is ready."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
