"""Prints 1 if the database has the final state that the task in `TASK` requires, otherwise 0."""

import os
import sqlite3

database = sqlite3.connect("warehouse.db")
stock = dict(database.execute("select name, stock from items"))
order_rows = database.execute("select item, units, state from orders order by id").fetchall()
initial_order_rows = [(4, 5, "open"), (1, 10, "open"), (4, 1, "open")]

is_solved = {
    "restock": (
        stock == {"bolt": 50, "nut": 10, "washer": 10, "spring": 25}
        and order_rows == initial_order_rows
    ),
    "fulfil": order_rows == [*initial_order_rows, (3, 12, "shipped")],
    "discontinue": stock == {"bolt": 50, "nut": 4, "washer": 7} and order_rows == [(1, 10, "open")],
}
print(int(is_solved[os.environ["TASK"]]))
