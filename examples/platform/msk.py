"""A token provider for Amazon MSK with IAM. It needs `pip install aws-msk-iam-sasl-signer-python`.

rankstream serve algorithm.py --brokers HOST:9098 --token-provider msk.py:token
"""

import os

from aws_msk_iam_sasl_signer import MSKAuthTokenProvider


def token() -> tuple[str, float]:
    """A token from the usual AWS credentials, and the time of its expiry in Unix seconds."""
    signed, expiry_ms = MSKAuthTokenProvider.generate_auth_token(os.environ["AWS_REGION"])
    return signed, expiry_ms / 1000
