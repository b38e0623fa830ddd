"""An HTTP API for a warehouse's items, stock and orders. It listens on `PORT`."""

import json
import os
import re
import sqlite3
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

database = sqlite3.connect("warehouse.db")
database.row_factory = sqlite3.Row
database.executescript("""
    pragma foreign_keys = on;
    create table items (id integer primary key, name text, cents integer,
        stock integer constraint enough_in_stock check (stock >= 0));
    create table orders (id integer primary key, item integer not null references items,
        units integer constraint some_units check (units > 0), state text default 'open');
    insert into items values (1, 'bolt', 30, 50), (2, 'nut', 12, 4), (3, 'washer', 5, 7),
        (4, 'spring', 80, 25);
    insert into orders (item, units) values (4, 5), (1, 10), (4, 1);
""")


class ApiError(Exception):
    """A rejected request. Its arguments are the HTTP status and the error message."""


def fetch_all(query: str, *values: Any) -> list[dict[str, Any]]:
    return [dict(row) for row in database.execute(query, values)]


def fetch_one(query: str, *values: Any) -> dict[str, Any]:
    if not (rows := fetch_all(query, *values)):
        raise ApiError(404, "there is no such item, or no such open order")
    return rows[0]


def get_integer(body: Any, key: str) -> int:
    if not (isinstance(body, dict) and type(body.get(key)) is int and abs(body[key]) < 10**6):
        raise ApiError(400, f"the body must be a JSON object with a whole number {key!r}")
    return int(body[key])


def restock_item(body: Any, item_id: str) -> Any:
    statement = "update items set stock = stock + ? where id = ? returning *"
    return fetch_one(statement, get_integer(body, "units"), item_id)


def create_order(body: Any) -> Any:
    statement = "insert into orders (item, units) values (?, ?) returning *"
    return fetch_one(statement, get_integer(body, "item"), get_integer(body, "units"))


def ship_order(body: Any, order_id: str) -> Any:
    statement = "update orders set state = 'shipped' where id = ? and state = 'open' returning *"
    order = fetch_one(statement, order_id)
    restock_item({"units": -order["units"]}, order["item"])
    return order


ROUTES: dict[str, Any] = {
    "GET /": lambda body: {"routes": list(ROUTES), "bodies": EXAMPLE_BODIES},
    "GET /items": lambda body: fetch_all("select * from items"),
    "GET /orders": lambda body: fetch_all("select * from orders"),
    "POST /items/ID/restock": restock_item,
    "POST /orders": create_order,
    "POST /orders/ID/ship": ship_order,
    "DELETE /items/ID": lambda body, item_id: fetch_one(
        "delete from items where id = ? returning *", item_id
    ),
    "DELETE /orders/ID": lambda body, order_id: fetch_one(
        "delete from orders where id = ? and state = 'open' returning *", order_id
    ),
}
EXAMPLE_BODIES = {"POST /items/ID/restock": {"units": 1}, "POST /orders": {"item": 1, "units": 1}}


class WarehouseHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # Buffer each response, so that it is sent in one write.

    def dispatch_request(self) -> tuple[int, Any]:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        route = ROUTES.get(f"{self.command} {re.sub('[0-9]+', 'ID', self.path)}")
        if route is None or "ID" in self.path:
            return 404, {"error": "no such route; GET / lists them"}
        try:
            with database:
                return 200, route(json.loads(body or "null"), *re.findall("[0-9]+", self.path))
        except ApiError as error:
            return error.args[0], {"error": error.args[1]}
        except sqlite3.IntegrityError as error:
            return 409, {"error": str(error)}
        except ValueError:
            return 400, {"error": "the body is not JSON"}

    def handle_request(self) -> None:
        status, value = self.dispatch_request()
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = handle_request

    def log_message(self, format: str, *arguments: Any) -> None:
        """Disable the access log."""


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), WarehouseHandler).serve_forever()
