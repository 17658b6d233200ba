import pytest

from tests.support.bucket import Gate


@pytest.fixture
def gate(bucket, s3):
    """A proxy in front of the S3 server, used by the stores that start from now on."""
    with Gate(s3.port) as opened:
        bucket.reach_by(opened.port)
        yield opened
