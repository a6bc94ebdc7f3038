# UNTESTED: this image has never been built, for want of a container engine. Its commands are tested outside one.
FROM python:3.11-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY api api
COPY lumen_etl lumen_etl
COPY plugins plugins
RUN pip install --no-cache-dir --constraint constraints.txt '.[celery]' && useradd --create-home lumen

USER lumen
WORKDIR /home/lumen
# The folder is made here so that a volume on it belongs to this user. With a DATABASE_URL, `prepare` only compiles.
RUN mkdir .lumen && DATABASE_URL=unused lumen-etl prepare

ENTRYPOINT ["lumen-etl"]
CMD ["up"]
