FROM python:3.12-slim

WORKDIR /app
COPY . .
RUN pip install --no-cache-dir . \
    && rm -r build \
    && useradd --uid 10001 --create-home rankstream \
    && install -d -o rankstream /var/lib/rankstream /var/lib/rankstream-data

USER 10001
ENV RANKSTREAM_PACKAGES=/var/lib/rankstream
CMD ["rankstream", "--help"]
