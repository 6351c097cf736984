"""Signs requests for Amazon Managed Service for Prometheus."""

from trimtab.aws import AwsCredentialsProvider

_SERVICE_NAME = "aps"


class SigV4Signer:
    def __init__(self, region: str) -> None:
        self._region = region
        self._credentials_provider = AwsCredentialsProvider("--prometheus-aws-region")

    def build_headers(self, url: str) -> dict[str, str]:
        """Return the headers that authenticate a GET request for `url`. May block to refresh the credentials."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("GET", url)
        SigV4Auth(self._credentials_provider.load_credentials(), _SERVICE_NAME, self._region).add_auth(request)
        return dict(request.headers)
