"""A token provider whose tokens are unsigned, as Kafka's default validator takes them."""

import base64
import json
import os
import time


def _part(fields):
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).rstrip(b"=").decode()


def token(scope="ranking", lifetime_s=None):
    expiry_s = time.time() + (lifetime_s or float(os.environ.get("TOKEN_LIFETIME_S", 600)))
    return f"{_part({'alg': 'none'})}.{_part({'sub': 'ranker', 'scope': scope, 'exp': expiry_s})}.", expiry_s


def wrong_scope():
    return token("billing")


def in_milliseconds():
    return token()[0], time.time() * 1000


def failing():
    raise ConnectionError("the identity service is away")
