import type {
	IAuthenticateGeneric,
	Icon,
	ICredentialTestRequest,
	ICredentialType,
	INodeProperties,
} from 'n8n-workflow';

export class SendledgerApi implements ICredentialType {
	name = 'sendledgerApi';

	displayName = 'Sendledger API';

	icon: Icon = { light: 'file:../icons/sendledger.svg', dark: 'file:../icons/sendledger.dark.svg' };

	properties: INodeProperties[] = [
		{
			displayName: 'Run <code>sendledger connect n8n</code> to get both values.',
			name: 'notice',
			type: 'notice',
			default: '',
		},
		{
			displayName: 'URL',
			name: 'url',
			type: 'string',
			required: true,
			default: '',
			placeholder: 'e.g. http://sendledger:8025',
			description: 'Where n8n can reach the HTTP API of sendledger',
		},
		{
			displayName: 'Token',
			name: 'token',
			type: 'string',
			typeOptions: { password: true },
			required: true,
			default: '',
			description: "A producer's token. Only deciding and reading an email's content need an operator's.",
		},
	];

	authenticate: IAuthenticateGeneric = {
		type: 'generic',
		properties: { headers: { Authorization: '=Bearer {{ $credentials.token.trim() }}' } },
	};

	test: ICredentialTestRequest = {
		request: {
			baseURL: '={{ $credentials.url.trim().replace(/(\\/v1)?\\/*$/, "") }}',
			url: '/v1/whoami',
		},
	};
}
