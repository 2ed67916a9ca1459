FROM python:3.12-slim

# The extras to install, such as "s3,schemas,tracing".
ARG EXTRAS=""

# LightGBM's wheel needs OpenMP's library.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists

WORKDIR /app
COPY . .
RUN pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}" \
    && rm -r build \
    && useradd --uid 10001 --create-home rankstream \
    && install -d -o rankstream /var/lib/rankstream /var/lib/rankstream-data /var/lib/rankstream-join

USER 10001
ENV RANKSTREAM_PACKAGES=/var/lib/rankstream
CMD ["rankstream", "--help"]
