load_from:
  - python_module:
      module_name: lumen_etl.orchestration.definitions
      location_name: lumen_etl
