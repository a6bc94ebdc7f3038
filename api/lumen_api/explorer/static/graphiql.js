// Starts GraphiQL. Its requests go to the page's own URL, so they carry the explorer's cookie.
const defaultQuery = `{
  contracts {
    contractId
    eventCount
  }
}
`;
const fetcher = GraphiQL.createFetcher({ url: location.pathname, enableIncrementalDelivery: false });
ReactDOM.createRoot(document.getElementById("graphiql")).render(React.createElement(GraphiQL, { fetcher, defaultQuery }));
